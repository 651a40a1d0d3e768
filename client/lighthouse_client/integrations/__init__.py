"""Lighthouse under Hugging Face's Trainer, Lightning and Accelerate. Each module needs the extra of its name."""
