"""From an image file to pixels. It needs NumPy and the image libraries, and nothing else of mitjax."""
