"""Data that lies in files: arrays, tables, TFRecords and folders of images."""
