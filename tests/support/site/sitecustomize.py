"""Run by each interpreter that a test starts. Collecting garbage less often spares the libraries' imports a tenth."""

import gc

gc.set_threshold(50_000)
