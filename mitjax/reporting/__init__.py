"""All that is shown. A report is a sequence of `blocks`, which `renderers` turns into each format."""
