"""The on-disk cache of decoded and resized frames, masks and features."""
