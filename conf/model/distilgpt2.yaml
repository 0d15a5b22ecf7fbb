name: ${.id}
_target_: privarena.models.language.pretrained
id: distilbert/distilgpt2 # any causal model on the Hugging Face hub, or a folder
offline: ${offline}
