"""Analysis: tunnel metrics, paired tests, SHAP Slope and compression."""
