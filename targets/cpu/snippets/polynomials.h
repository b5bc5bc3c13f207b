// Minimax polynomials. Written by tools/fit_maths.py: change that, not this.

//: root_exp_poly f32xN
// (exp(x / 2) - 1) / x, for x in [-0.6932, 0.6932].
$INLINE $T root_exp_poly_$t($T x) {
  $T p = mad_$t(x, 2.1630714e-05f, 0.00026169253f);
  p = mad_$t(p, x, 0.00260425f);
  p = mad_$t(p, x, 0.02083304f);
  p = mad_$t(p, x, 0.124999985f);
  p = mad_$t(p, x, 0.5f);
  return p;
}

//: expm1_poly f32xN
// (expm1(x) - x) / x^2, for x in [-0.3467, 0.3467].
$INLINE $T expm1_poly_$t($T x) {
  $T p = mad_$t(x, 0.0013882514f, 0.008366538f);
  p = mad_$t(p, x, 0.0416672f);
  p = mad_$t(p, x, 0.16666543f);
  p = mad_$t(p, x, 0.49999997f);
  return p;
}

//: expm1_poly f64xN
// (expm1(x) - x) / x^2, for x in [-0.3467, 0.3467].
$INLINE $T expm1_poly_$t($T x) {
  $T z = x * x;
  $T odd = mad_$t(z, 2.505381562905621e-08, 2.7557407519595294e-06);
  odd = mad_$t(odd, z, 0.00019841269718928896);
  odd = mad_$t(odd, z, 0.008333333333389627);
  odd = mad_$t(odd, z, 0.16666666666666588);
  $T even = mad_$t(z, 2.7626073494320383e-07, 2.4801505189162447e-05);
  even = mad_$t(even, z, 0.001388888893163052);
  even = mad_$t(even, z, 0.04166666666657657);
  return mad_$t(mad_$t(even, x, odd), x, 0.5000000000000006);
}

//: exp2_poly f32xN
// (2^x - 1) / x, for x in [-0.5, 0.5].
$INLINE $T exp2_poly_$t($T x) {
  $T p = mad_$t(x, 0.00015353374f, 0.0013398874f);
  p = mad_$t(p, x, 0.009618437f);
  p = mad_$t(p, x, 0.055503324f);
  p = mad_$t(p, x, 0.24022648f);
  p = mad_$t(p, x, 0.6931472f);
  return p;
}

//: exp2_poly f64xN
// (2^x - 1) / x, for x in [-0.5, 0.5].
$INLINE $T exp2_poly_$t($T x) {
  $T z = x * x;
  $T odd = mad_$t(z, 7.073783111517856e-09, 1.3215435283108519e-06);
  odd = mad_$t(odd, z, 0.00015403530457110438);
  odd = mad_$t(odd, z, 0.00961812910759412);
  odd = mad_$t(odd, z, 0.2402265069591013);
  $T even = mad_$t(z, 4.434775647899243e-10, 1.0178199540320174e-07);
  even = mad_$t(even, z, 1.525273349320896e-05);
  even = mad_$t(even, z, 0.0013333558146774531);
  even = mad_$t(even, z, 0.055504108664820084);
  return mad_$t(mad_$t(even, x, odd), x, 0.6931471805599453);
}

//: tanh_poly f32xN
// (r / tanh(r) - 1) / (2 r^2), where x = r^2, for x in [0, 0.03007].
$INLINE $T tanh_poly_$t($T x) {
  $T p = mad_$t(x, -0.011066965f, 0.16666625f);
  return p;
}

//: tanh_poly f64xN
// (r / tanh(r) - 1) / (2 r^2), where x = r^2, for x in [0, 0.03007].
$INLINE $T tanh_poly_$t($T x) {
  $T p = mad_$t(x, 1.0593524488997177e-05, -0.00010581696709135432);
  p = mad_$t(p, x, 0.0010582010112689059);
  p = mad_$t(p, x, -0.011111111110804749);
  p = mad_$t(p, x, 0.16666666666666602);
  return p;
}

//: erf_poly f32xN
// -log(erfc(x)) / x - 1, for x in [0, 4].
$INLINE $T erf_poly_$t($T x) {
  $T p = mad_$t(x, -9.2560485e-06f, 0.000117639494f);
  p = mad_$t(p, x, -0.0006328311f);
  p = mad_$t(p, x, 0.0016670183f);
  p = mad_$t(p, x, -0.00016038814f);
  p = mad_$t(p, x, -0.019153068f);
  p = mad_$t(p, x, 0.10277783f);
  p = mad_$t(p, x, 0.6366194f);
  p = mad_$t(p, x, 0.12837917f);
  return p;
}

//: erf_poly f64xN
// -log(erfc(x)) / x - 1, for x in [0, 6].
$INLINE $T erf_poly_$t($T x) {
  $T z = x * x;
  $T odd = mad_$t(z, -3.591905708116171e-15, -3.364146342533517e-12);
  odd = mad_$t(odd, z, -3.760541497874513e-10);
  odd = mad_$t(odd, z, -1.0772957778557491e-08);
  odd = mad_$t(odd, z, -6.573032977343722e-08);
  odd = mad_$t(odd, z, 5.70642584698008e-07);
  odd = mad_$t(odd, z, 3.1329755867565686e-06);
  odd = mad_$t(odd, z, -2.957565828709898e-05);
  odd = mad_$t(odd, z, 2.590450265531709e-05);
  odd = mad_$t(odd, z, 0.001696207670109769);
  odd = mad_$t(odd, z, -0.019128446993091144);
  odd = mad_$t(odd, z, 0.6366197723675909);
  $T even = mad_$t(z, 1.614757995277235e-13, 4.301561446276729e-11);
  even = mad_$t(even, z, 2.3604208506642842e-09);
  even = mad_$t(even, z, 3.4583580626475016e-08);
  even = mad_$t(even, z, -1.1714624655936567e-08);
  even = mad_$t(even, z, -2.0372012785648654e-06);
  even = mad_$t(even, z, 3.169659758126071e-06);
  even = mad_$t(even, z, 6.442046607228998e-05);
  even = mad_$t(even, z, -0.0005901324311641272);
  even = mad_$t(even, z, -0.00020919485396101229);
  even = mad_$t(even, z, 0.10277260330131527);
  return mad_$t(mad_$t(even, x, odd), x, 0.12837916709551256);
}

//: log1p_poly f32xN
// (log1p(x) - x) / x^2, for x in [-0.2929, 0.4143].
$INLINE $T log1p_poly_$t($T x) {
  $T p = mad_$t(x, 0.08732634f, -0.14306922f);
  p = mad_$t(p, x, 0.14918408f);
  p = mad_$t(p, x, -0.16570601f);
  p = mad_$t(p, x, 0.19962046f);
  p = mad_$t(p, x, -0.25001752f);
  p = mad_$t(p, x, 0.3333395f);
  p = mad_$t(p, x, -0.4999999f);
  return p;
}

//: atanh_poly f64xN
// (atanh(r) - r) / r^3, where x = r^2, for x in [0, 0.02945].
$INLINE $T atanh_poly_$t($T x) {
  $T p = mad_$t(x, 0.07397984457947077, 0.07657026067775127);
  p = mad_$t(p, x, 0.09091782061490083);
  p = mad_$t(p, x, 0.11111099289940521);
  p = mad_$t(p, x, 0.14285714371147412);
  p = mad_$t(p, x, 0.1999999999970761);
  p = mad_$t(p, x, 0.3333333333333367);
  return p;
}

//: sinh_poly f32xN
// (sinh(r) - r) / r^3, where x = r^2, for x in [0, 1].
$INLINE $T sinh_poly_$t($T x) {
  $T p = mad_$t(x, 0.00020372194f, 0.008330284f);
  p = mad_$t(p, x, 0.16666716f);
  return p;
}

//: sinh_poly f64xN
// (sinh(r) - r) / r^3, where x = r^2, for x in [0, 1].
$INLINE $T sinh_poly_$t($T x) {
  $T p = mad_$t(x, 7.758747737572129e-13, 1.6057259804675122e-10);
  p = mad_$t(p, x, 2.505212313625144e-08);
  p = mad_$t(p, x, 2.7557319157074893e-06);
  p = mad_$t(p, x, 0.00019841269841431862);
  p = mad_$t(p, x, 0.008333333333333148);
  p = mad_$t(p, x, 0.16666666666666669);
  return p;
}

//: sin_poly f32xN
// (sin(r) - r) / r^3, where x = r^2, for x in [0, 0.6561].
$INLINE $T sin_poly_$t($T x) {
  $T p = mad_$t(x, -0.00019494578f, 0.008332007f);
  p = mad_$t(p, x, -0.16666652f);
  return p;
}

//: sin_poly f64xN
// (sin(r) - r) / r^3, where x = r^2, for x in [0, 0.6561].
$INLINE $T sin_poly_$t($T x) {
  $T p = mad_$t(x, 1.5885883790835645e-10, -2.5050568968381873e-08);
  p = mad_$t(p, x, 2.7557312480058966e-06);
  p = mad_$t(p, x, -0.00019841269826310312);
  p = mad_$t(p, x, 0.008333333333318049);
  p = mad_$t(p, x, -0.16666666666666616);
  return p;
}

//: cos_poly f32xN
// (cos(r) - 1) / r^2, where x = r^2, for x in [0, 0.6561].
$INLINE $T cos_poly_$t($T x) {
  $T p = mad_$t(x, 2.4356663e-05f, -0.0013886386f);
  p = mad_$t(p, x, 0.041666612f);
  p = mad_$t(p, x, -0.5f);
  return p;
}

//: cos_poly f64xN
// (cos(r) - 1) / r^2, where x = r^2, for x in [0, 0.6561].
$INLINE $T cos_poly_$t($T x) {
  $T p = mad_$t(x, -1.1345751664482887e-11, 2.0875426263875033e-09);
  p = mad_$t(p, x, -2.755731186011788e-07);
  p = mad_$t(p, x, 2.480158727912599e-05);
  p = mad_$t(p, x, -0.0013888888888852115);
  p = mad_$t(p, x, 0.04166666666666638);
  p = mad_$t(p, x, -0.5);
  return p;
}

//: atan_poly f32xN
// (atan(r) - r) / r^3, where x = r^2, for x in [0, 1].
$INLINE $T atan_poly_$t($T x) {
  $T p = mad_$t(x, 0.0029207114f, -0.016368024f);
  p = mad_$t(p, x, 0.04321206f);
  p = mad_$t(p, x, -0.075522356f);
  p = mad_$t(p, x, 0.10666017f);
  p = mad_$t(p, x, -0.14211059f);
  p = mad_$t(p, x, 0.19993773f);
  p = mad_$t(p, x, -0.33333153f);
  return p;
}

//: atan_poly f64xN
// (atan(r) - r) / r^3, where x = r^2, for x in [0, 1].
$INLINE $T atan_poly_$t($T x) {
  $T z = x * x;
  $T odd = mad_$t(z, 1.3225448915220177e-05, 0.0008313393527883665);
  odd = mad_$t(odd, z, 0.007196601740922783);
  odd = mad_$t(odd, z, 0.02198500600690397);
  odd = mad_$t(odd, z, 0.0366419928617888);
  odd = mad_$t(odd, z, 0.04722323844619395);
  odd = mad_$t(odd, z, 0.058805279311847224);
  odd = mad_$t(odd, z, 0.07692279841967431);
  odd = mad_$t(odd, z, 0.11111111007041134);
  odd = mad_$t(odd, z, 0.1999999999995147);
  $T even = mad_$t(z, -0.00015216462270524906, -0.0028849685544594457);
  even = mad_$t(even, z, -0.01390070136924527);
  even = mad_$t(even, z, -0.029903985338659917);
  even = mad_$t(even, z, -0.04219183090168355);
  even = mad_$t(even, z, -0.05253519050149127);
  even = mad_$t(even, z, -0.06666404078181432);
  even = mad_$t(even, z, -0.09090907003236601);
  even = mad_$t(even, z, -0.14285714282575665);
  return mad_$t(mad_$t(even, x, odd), x, -0.3333333333333307);
}

//: asin_poly f32xN
// (asin(r) - r) / r^3, where x = r^2, for x in [0, 0.25].
$INLINE $T asin_poly_$t($T x) {
  $T p = mad_$t(x, 0.04216605f, 0.024179682f);
  p = mad_$t(p, x, 0.04547034f);
  p = mad_$t(p, x, 0.07495298f);
  p = mad_$t(p, x, 0.16666752f);
  return p;
}

//: asin_poly f64xN
// (asin(r) - r) / r^3, where x = r^2, for x in [0, 0.25].
$INLINE $T asin_poly_$t($T x) {
  $T z = x * x;
  $T odd = mad_$t(z, 0.031912103047921185, 0.019528106227633478);
  odd = mad_$t(odd, z, 0.012169197935638462);
  odd = mad_$t(odd, z, 0.017359704548539644);
  odd = mad_$t(odd, z, 0.030381959136361214);
  odd = mad_$t(odd, z, 0.07500000000336994);
  $T even = mad_$t(z, -0.01622400639822104, 0.0065280340083392115);
  even = mad_$t(even, z, 0.013885237569671633);
  even = mad_$t(even, z, 0.022371758064813816);
  even = mad_$t(even, z, 0.04464285682834334);
  return mad_$t(mad_$t(even, x, odd), x, 0.16666666666665408);
}

//: pow_log2_poly f32xN
// log2((1 + s) / (1 - s)) / s, where x = s^2, for x in [0, 0.02945].
#define pow_log2_poly_$t(x) \
  (2.8853900817901 + x * \
  (0.9617966733233267 + x * \
  (0.5770835886856448 + x * \
  (0.41167248447964094 + x * \
  (0.3407346432016756)))))

//: pow_exp2_poly f32xN
// (2^x - 1) / x, for x in [-0.5001, 0.5001].
#define pow_exp2_poly_$t(x) \
  (0.6931472028815086 + x * \
  (0.24022647910623557 + x * \
  (0.055503324094911696 + x * \
  (0.009618437563396878 + x * \
  (0.0013398900093177734 + x * \
  (0.0001535335253498289))))))
