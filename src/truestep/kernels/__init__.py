"""Attention, the fused head, dropout and few-row linear layers, in Python and C++."""
