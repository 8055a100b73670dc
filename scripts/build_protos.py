"""Compile the gateway's .proto files into the descriptor set that ships beside them. Needs grpcio-tools.

Usage: python scripts/build_protos.py [OUTPUT]
"""

import sys
from pathlib import Path

from grpc_tools import protoc

PROTOS = Path(__file__).resolve().parents[1] / "kvcluster" / "_tair" / "gateway" / "protos"

if __name__ == "__main__":
    output = sys.argv[1] if len(sys.argv) > 1 else PROTOS / "descriptors.binpb"
    sources = sorted(path.name for path in PROTOS.glob("*.proto"))
    sys.exit(protoc.main(["protoc", f"--proto_path={PROTOS}", f"--descriptor_set_out={output}", *sources]))
