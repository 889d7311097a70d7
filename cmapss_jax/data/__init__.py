"""Loading of tabular records into a `Fleet`: column roles, failure events, censoring and segmentation into lives."""
