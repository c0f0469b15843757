"""Readers that turn image files into pixels, and tables into rows."""
