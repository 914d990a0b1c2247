"""One small interface, one adapter per model family, and the packed forward that they share."""
