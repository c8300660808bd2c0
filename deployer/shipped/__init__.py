"""Programs that run in our containers. Each stands alone, on a minimal Python."""
