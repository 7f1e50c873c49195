"""Schedules for CPUs: work-groups of one, explicit vectors and register tiles."""
