/* What ehbpf reads in the file of Python 3.12, or of a free-threaded 3.14. */
#ifdef DESCRIBES_ITSELF
long _PyRuntime[96] = {
	0x7970677562656478, 0x030e00f0, 1, [5] = 808, [8] = 7272, 7344, [20] = 8000,
	[24] = 8, 16, 72, 152, [32] = 8, 0, 56, 80, 78, 64, 72,
	[40] = 128, 136, 144, 152, 84, [48] = 232, 224, [51] = 24, [53] = 40, 104, 184,
	[75] = 32, 48, [78] = 48, 32, 56,
};
#else
long _PyRuntime[1] = { 1 };
long Py_Version = 0x030c00f0;
long PyCode_Type[5] = { [4] = 192 };
long PyUnicode_Type[5] = { [4] = 64 };
#endif

extern void Py_BytesMain(void);

void _PyEval_EvalFrameDefault(void) {}
void PyEval_EvalFrameEx(void) { Py_BytesMain(); }
