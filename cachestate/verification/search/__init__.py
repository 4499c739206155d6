"""Counterexample search by an evolutionary algorithm that needs only forward passes."""
