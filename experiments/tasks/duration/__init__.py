"""The remaining-duration prediction and phase recognition task."""
