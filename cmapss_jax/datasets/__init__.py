"""The public C-MAPSS and N-CMAPSS datasets: their columns, files and download."""
