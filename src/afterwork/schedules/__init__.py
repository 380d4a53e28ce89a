"""Recurring schedules: their cron expressions, their ticks and their end."""
