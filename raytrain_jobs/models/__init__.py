"""What tasks' models share: backbones, norm layers and loading weights."""
