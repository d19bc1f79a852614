"""HTML pages and plots of runs and searches, from their folders alone."""
