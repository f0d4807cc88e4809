"""Images: where they come from, and how they become pixels of one size."""
