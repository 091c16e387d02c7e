"""What the tests with a Hub of their own share."""

import http.server

# A fresh process, since the Hub's client reads its address on import. It takes a command from each line.
COMMANDS = """
import json, os, sys
from truestep.cli.main import main
from truestep.loop import signals
codes = os.fdopen(os.dup(1), "w", 1)
os.dup2(2, 1)
for line in sys.stdin:
    with signals.deferred():  # so that the next command knows nothing of a signal
        print(main(json.loads(line)), file=codes)
"""


class QuietHandler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass
