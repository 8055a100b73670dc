"""The parts of the vLLM connector. Only `stats` and `hooks` import vLLM; the others take its objects as arguments.

Importing them must not load numba, as `Cache` does: vLLM 0.32's CPU worker fails to start once that is loaded.
"""
