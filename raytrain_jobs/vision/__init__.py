"""What tasks share: images, backbones, norm layers and tiled inference."""
