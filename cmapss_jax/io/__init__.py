"""Readers and writers of tables, and atomic file writes. This package does not depend on fleets."""
