"""Maintenance decisions from RUL distributions: replacement policies, their cost, workload forecasts and schedules."""
