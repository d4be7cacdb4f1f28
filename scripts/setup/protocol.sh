#!/usr/bin/env bash
# Compiles the server's .proto files into its descriptors, or into the file that the argument names.
set -euo pipefail
folder=serving/server/grpc
"${CLIENTS_PYTHON:-.venv/clients/bin/python}" -m grpc_tools.protoc --proto_path=$folder \
    --descriptor_set_out="${1:-$folder/protocol.binpb}" inference.proto health.proto
