"""A stand-in for CANN, on which the real torch_npu and MindSpore's real Ascend plugin run with no NPU."""
