"""Files, images and terminals."""
