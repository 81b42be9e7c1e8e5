"""What each verb does, from formats, the reference, analysis and repair."""
