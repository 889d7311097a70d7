"""Survival analysis: Kaplan-Meier, censoring weights (IPCW), survival targets, competing risks and Weibull models."""
