"""The requests that brokers and name servers answer, and their replies. There is one module for each subject.

`base.py` says how one is declared, and `catalog.py` lists them all.
"""
