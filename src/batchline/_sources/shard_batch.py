from batchline._formats.tar.format import read_columns as read_columns
