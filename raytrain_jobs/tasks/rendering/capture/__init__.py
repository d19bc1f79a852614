"""From a video, or photographs without poses, to a COLMAP folder."""
