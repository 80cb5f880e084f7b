// Token files are mapped as any other files of rows are.
#include "../rows/mapped_files.cpp"
