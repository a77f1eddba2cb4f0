"""The routes of Text Generation Inference (TGI), with their request bodies and reply formats."""
