"""Arrays in, figures out: metrics, calibrators and intervals. Nothing here opens a file or prints."""
