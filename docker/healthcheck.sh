#!/bin/bash
# Succeeds if the service answers. Not every base image has curl.
exec python3 - "${APICHECK_PORT:-8000}" <<'PYTHON'
import http.client, sys

connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=4)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
PYTHON
