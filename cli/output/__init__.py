"""What the commands print, plot and write."""
