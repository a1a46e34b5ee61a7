/* Runs each argument as Python, each in an interpreter that is initialized anew. */
void Py_Initialize(void);
void Py_Finalize(void);
int PyRun_SimpleString(const char *source);

__attribute__((noinline)) int run_script(const char *source)
{
	Py_Initialize();
	int status = PyRun_SimpleString(source);
	Py_Finalize();
	return status;
}

int main(int count, char **arguments)
{
	for (int index = 1; index < count; index++)
		if (run_script(arguments[index]) != 0)
			return 1;
	return 0;
}
