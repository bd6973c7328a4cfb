"""ms-swift: `swift sft`, `swift pt` and `swift rlhf`."""
