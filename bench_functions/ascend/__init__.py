"""What MindSpeed, vllm-ascend and MindFormers call beyond `fusion/`: in-place, serving and quantised operators.

Each module has a table by dumped PyTorch name. MindSpore's twins are in `primitives/ascend.py`.
"""
