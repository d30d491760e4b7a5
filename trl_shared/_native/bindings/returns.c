/* The sums of n-step returns, which would take NumPy a dozen calls. */
#include "bindings/module.h" /* first, as it includes Python.h */

/* Rewards past the last one that counts are never read, as they may be infinite. */
#define DISCOUNT(type)                                                                             \
    for (uint64_t i = 0; i < count; i++)                                                           \
        for (uint64_t w = 0; w < width; w++) {                                                     \
            const type *reward = (const type *)rewards + i * steps * width + w;                    \
            double sum = 0, factor = 1;                                                            \
            for (int64_t k = 0; k <= ((const int64_t *)later)[i]; k++, factor *= gamma)            \
                sum += factor * reward[(uint64_t)k * width];                                       \
            ((type *)firsts)[i * width + w] = *reward;                                             \
            ((type *)sums)[i * width + w] = (type)sum;                                             \
        }

PyObject *discount(PyObject *Py_UNUSED(module), PyObject *args) {
    uint64_t rewards, count, steps, width, later, firsts, sums;
    int are_doubles;
    double gamma;
    if (!PyArg_ParseTuple(args, "kp(kkk)kdkk", &rewards, &are_doubles, &count, &steps, &width,
                          &later, &gamma, &firsts, &sums))
        return NULL;
    if (are_doubles) {
        DISCOUNT(double)
    } else {
        DISCOUNT(float)
    }
    return Py_BuildValue("");
}
