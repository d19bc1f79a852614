"""Reading the user's data: paths, caches, images, formats, splits and validation."""
