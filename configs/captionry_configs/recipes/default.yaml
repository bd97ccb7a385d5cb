# SigLIP features, a small Transformer decoder, MLE and then GAN/SCST.
# It sets nothing: these are the values that every key has unless a recipe changes it. See docs/recipes.md.
