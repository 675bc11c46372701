"""Image encoders: timm models and custom `Encoder` subclasses."""
