"""Kinds of fault that users of messaging libraries run into, each with its right outcome.

Those that need only two connected ends are in the conformance suite.
"""
