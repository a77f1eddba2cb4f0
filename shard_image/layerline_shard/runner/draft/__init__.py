"""What proposes the tokens after each sampled one on the last stage: a draft model, or an MTP head."""
