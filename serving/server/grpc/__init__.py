"""The Open Inference Protocol over gRPC. It is imported only where TORCHCRATE_GRPC_PORT is set."""
