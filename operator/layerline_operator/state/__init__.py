"""Defines the records that the operator stores between reconciles, and migrates those of earlier releases."""
