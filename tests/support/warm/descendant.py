"""Importing this lets a fresh process, such as a Prefect flow's, start warm ones in its turn."""

import os

from warm import FOLDER

if FOLDER in os.environ:
    import gc

    from warm import client

    gc.set_threshold(500_000, 20, 20)  # Its start is mostly imports, which make little garbage.
    client.install()
