"""From records to cached tokens. `prepare.py` lists the stages; training reads only `tables.py`."""
