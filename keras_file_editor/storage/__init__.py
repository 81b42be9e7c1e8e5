"""Where bytes come from, and how they are written without losing any."""
