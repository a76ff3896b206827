// The Python extension module. It checks nothing: `ops.py` has checked every shape in it, and `chunks.py` the step.
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>

#include "program.h"

static const char CAPSULE[] = "chatui.runtime";

static void destroy(PyObject *capsule) {
  Runtime *runtime = PyCapsule_GetPointer(capsule, CAPSULE);
  pool_stop(runtime->pool);
  free(runtime->scratch);
  free(runtime);
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
  int threads;
  unsigned long long model;
  if (!PyArg_ParseTuple(arguments, "iK", &threads, &model))
    return NULL;
  Runtime *runtime = calloc(1, sizeof(Runtime));
  if (!runtime || threads < 1 || !(runtime->pool = pool_start(threads, (PoolModel *)model))) {
    free(runtime);
    return PyErr_Format(PyExc_OSError, "cannot start %d threads", threads);
  }
  return PyCapsule_New(runtime, CAPSULE, destroy);
}

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
  int count = 0;
  while (instruction_set(count))
    count++;
  PyObject *names = PyTuple_New(count);
  for (int i = 0; names && i < count; i++)
    PyTuple_SetItem(names, i, PyUnicode_FromString(instruction_set(i)->name));
  return names;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
  PyObject *capsule;
  int set_index;
  const char *program, *chunks, *page_tables;
  Py_ssize_t bytes, chunk_bytes, table_bytes;
  unsigned long long seconds;
  if (!PyArg_ParseTuple(arguments, "Oiy#y#y#K", &capsule, &set_index, &program, &bytes, &chunks, &chunk_bytes,
                        &page_tables, &table_bytes, &seconds))
    return NULL;
  Runtime *runtime = PyCapsule_GetPointer(capsule, CAPSULE);
  if (!runtime)
    return NULL;
  // Asking the CPU is slow under a hypervisor, so each set is looked up once.
  static const InstructionSet *sets[8];
  if (set_index < 0 || set_index >= 8 || !(sets[set_index] || (sets[set_index] = instruction_set(set_index))))
    return PyErr_Format(PyExc_ValueError, "no instruction set %d", set_index);
  set_step(runtime, (const Chunk *)chunks, chunk_bytes / (Py_ssize_t)sizeof(Chunk), (const int64_t *)page_tables);
  PyThreadState *thread = PyEval_SaveThread();
  bool succeeded = run_program(runtime, sets[set_index], (const uint8_t *)program, (size_t)bytes, (double *)seconds);
  PyEval_RestoreThread(thread);
  return succeeded ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyMethodDef methods[] = {
    {"start", start, METH_VARARGS, "Start a runtime with this many threads, or a model of one."},
    {"instruction_sets", instruction_sets, METH_NOARGS, "The sets that this CPU can run, best first."},
    {"run", run, METH_VARARGS, "Replay a program, without the GIL."},
    {NULL, NULL, 0, NULL},
};

#define AS_FORMAT(opcode, kernel, Record) "s(in)"
#define AS_VALUES(opcode, kernel, Record) , #kernel, opcode, (Py_ssize_t)sizeof(Record)

static int add_constants(PyObject *module) {
  PyObject *operations = Py_BuildValue("{" EACH_OPERATION(AS_FORMAT) "}" EACH_OPERATION(AS_VALUES));
  int status = PyModule_AddObjectRef(module, "OPERATIONS", operations);
  Py_XDECREF(operations);
  if (status || PyModule_AddIntMacro(module, PAGE_TOKENS) || PyModule_AddIntMacro(module, MAX_HEAD_SIZE) ||
      PyModule_AddIntMacro(module, MAX_FIT_COLUMNS))
    return -1;
  return 0;
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_constants}, {0, NULL}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_runtime", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__runtime(void) { return PyModuleDef_Init(&definition); }
